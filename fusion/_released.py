"""The modules of release 0.1 that now live in a folder."""

from analysis.moved import forward

forward(
    "fusion",
    {
        "mutation": "staging.mutation",
        "lowering": "region.lowering",
        "residuals": "region.residuals",
        "losses": "region.losses",
        "planning": "plan.chooser",
        "baseline": "plan.baseline",
        "tuning_cache": "plan.tuning_cache",
        "scans": "plan.scans",
        "benchmarking": "tuning.benchmarking",
        "comparison": "tuning.comparison",
        "components": "ragged.components",
        "partitions": "ragged.partitions",
        "grouped": "primitives.grouped",
        "split_primitives": "primitives.splits",
        "oracle_rules": "oracle.rules",
        "oracle_runs": "oracle.runs",
        "doctor": "cli.doctor",
    },
)
