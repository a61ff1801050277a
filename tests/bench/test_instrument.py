"""The benchmark is itself measured. These need an idle machine; `-s` prints their figures."""

import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack

import pytest

from ibpy import bench
from ibpy.bench._plan import plan_for_this_machine

pytestmark = [pytest.mark.soak, pytest.mark.usefixtures("soft")]

USUAL = "shared/napi/batched"
DIFFERENT = {"a is better", "b is better"}


def run(output=None, **choices):
    plan = plan_for_this_machine(**choices)
    return bench.document(bench.run(plan, devices=["soft0", "soft1"], output=output))


def verdicts(document):
    return {(c["a"], c["b"], c["measure"]): c["verdict"] for c in document["comparisons"]}


@pytest.mark.parametrize("hog", [False, True], ids=["idle", "beside a hog"])
def test_a_combination_against_itself_is_seldom_called_different(hog):
    """Short trials, so that each run looks at its intervals about twenty times."""
    brief = {"time_budget": 5, "seconds": 0.02, "warmup": 0, "pings": 0, "rate_mbps": 200}
    with ExitStack() as stack:
        if hog:
            spinning = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            stack.callback(stack.enter_context(spinning).kill)
        runs = [run(compare=((USUAL, USUAL),), **brief) for _ in range(100)]
    different = sum(bool(DIFFERENT & set(verdicts(each).values())) for each in runs)
    untrusted = sum(not each["trusted"] for each in runs)
    repeats = sorted(max(c["repeats"] for c in each["comparisons"]) for each in runs)[50]
    print(f"{different} of 100 different, {untrusted} untrusted, a median of {repeats} repeats")
    assert different <= 8


def test_a_tenth_more_cpu_is_found():
    burner = "shared/tests.bench.strategies:Burner/batched"
    runs = [run(compare=((USUAL, burner),), time_budget=25) for _ in range(20)]
    found = sum(verdicts(each)[USUAL, burner, "cpu_per_packet"] == "a is better" for each in runs)
    print(f"found in {found} of 20; the longest took {max(each['spent'] for each in runs):.0f} s")
    assert found >= 18


def test_five_default_runs_agree(tmp_path):
    runs = [verdicts(run(tmp_path / f"{number}.json")) for number in range(5)]
    answers = defaultdict(set)
    for each in runs:
        for question, verdict in each.items():
            answers[question].add(verdict)
    opposed = [question for question, given in answers.items() if given >= DIFFERENT]
    settled = [sum(v != "not settled" for v in each.values()) / len(each) for each in runs]
    print(f"{len(opposed)} contradictions; settled:", *(f"{share:.0%}" for share in settled))
    assert not opposed
    assert min(settled) >= 0.8
