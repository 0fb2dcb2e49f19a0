"""The modules of release 0.1 that now live in a folder."""

from analysis.moved import forward

forward(
    "pallas_kernels",
    {
        "program": "tiling.tiler",
        "schedule": "tiling.schedule",
        "outputs": "tiling.outputs",
        "tile_table": "tiling.tile_table",
        "numerics": "scalar.numerics",
        "formats": "scalar.formats",
        "host": "scalar.host",
        "timing": "cost.timing",
        "work": "cost.work",
    },
)
