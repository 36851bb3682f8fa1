"""The fields that commit df64998 prints with `--json`, which users' scripts depend on."""

INTERVAL_FIELDS = ["mean", "low", "high"]


def assert_summary_fields(summary):
    assert list(summary) == ["patients", "tolerance_mm", "overall", "structures", "caveat"]
    for aggregate in (summary["overall"], *summary["structures"].values()):
        assert list(aggregate) == ["cases", "outcomes", "metrics"]
        assert list(aggregate["metrics"]["dice"]) == INTERVAL_FIELDS
