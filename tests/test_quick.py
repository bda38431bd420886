"""`make check` runs the tests that quick.txt lists."""

from pathlib import Path

TESTS = Path(__file__).parent


def test_the_quick_tier_has_a_test_of_every_folder():
    paths = [TESTS.parent / line.split("::")[0] for line in (TESTS / "quick.txt").read_text().splitlines()]
    assert [path for path in paths if not path.exists()] == []
    covered = {path if path.is_dir() else path.parent for path in paths}
    assert {test.parent for test in TESTS.rglob("test_*.py")} == covered
