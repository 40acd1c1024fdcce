"""The GPU check's own plan."""

from tests.gpu import check


def test_each_half_fits_its_time_and_trains_the_real_presets():
    first = check.first_parts("cuda", "scratch")
    for parts in (first, check.more_parts("cuda")):
        assert sum(part.seconds for part in parts) <= check.TOTAL_SECONDS
    commands = " ".join(part.command for part in first)
    assert all(words in commands for words in ("model=quick", "model=medium", "plain plain-captured"))
    assert "max_steps" not in commands
