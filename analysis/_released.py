"""The modules of release 0.1 that now live in a folder."""

from analysis.moved import forward

forward(
    "analysis",
    {
        "terms": "ir.terms",
        "index": "ir.index",
        "guard": "ir.guard",
        "nodes": "ir.nodes",
        "gemm": "ir.gemm",
        "pointers": "ir.pointers",
        "elementwise": "rules.elementwise",
        "movement": "rules.movement",
        "products": "rules.products",
        "reductions": "rules.reductions",
        "support": "rules.support",
        "graph": "program.graph",
        "extents": "program.extents",
        "site": "grow.site",
        "reader": "grow.reader",
        "epilogue": "grow.epilogue",
        "algebra": "grow.algebra",
        "cut": "grow.cut",
        "driver": "grow.driver",
        "summary": "api",
    },
)
