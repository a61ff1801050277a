import pytest

from ibpy.bench import Plan, compare, document
from ibpy.bench._results.claims import narrowed_to_claims
from tests.bench.made_up import made_up_run


def verdicts(run):
    return {claim["id"]: claim["verdict"] for claim in document(run)["claims"]}


def as_claimed(cell):
    speed = {"interrupt": 1, "tasklet": 1, "softirq": 2, "napi": 1.5}.get(cell.strategy, 1)
    return speed * (2 if cell.sender == "batched" else 1) / (2 if cell.layout == "split" else 1)


def test_figures_that_fit_the_claims_make_them_hold():
    assert set(verdicts(made_up_run(as_claimed)).values()) == {"holds"}


def test_the_opposite_figures_reverse_them():
    found = verdicts(made_up_run(lambda cell: 1 / as_claimed(cell)))
    assert found.pop("3c") == "holds"  # reordering does not follow speed
    assert set(found.values()) == {"reversed"}


def test_a_gain_within_the_noise_is_no_clear_difference():
    run = made_up_run(lambda cell: as_claimed(cell) ** 0.01, noise=0.2, seed=1)
    assert verdicts(run)["2"] == document(run)["control"]["verdict"] == "no clear difference"


def test_a_claim_takes_the_cells_that_there_are_or_is_not_measured():
    run = made_up_run(as_claimed, strategies=("tasklet", "napi"), layouts=("split-lazy",))
    claims = {claim["id"]: claim for claim in document(run)["claims"]}
    assert [name for name, claim in claims.items() if claim["ratio"]] == ["3b", "4b"]
    assert claims["3b"]["compared"] == ["split-lazy/napi/each", "split-lazy/tasklet/each"]
    assert claims["3b"]["ratio"] == pytest.approx(1.5, rel=0.05)
    assert (claims["1a"]["verdict"], claims["1a"]["interval"]) == ("not measured", None)


def test_six_cells_are_enough_for_every_verdict():
    only = narrowed_to_claims(Plan()).only
    assert len(only) == 6
    assert set(verdicts(made_up_run(as_claimed, only=only)).values()) == {"holds"}


def test_pairs_that_ran_together_are_not_taken_for_repeats():
    assert set(verdicts(made_up_run(as_claimed, repeats=1, pairs=8)).values()) == {
        "no clear difference"
    }


def test_each_goal_gets_its_best_combination():
    def speed(cell):
        return {"split/busy/each": 3, "shared/napi/each": 2.999}.get(cell.combination, 1)

    best = document(made_up_run(speed))["recommendations"]
    assert [found["goal"] for found in best] == ["throughput", "latency", "cpu"]
    for found in best:
        names = {f"{found['layout']}/{found['strategy']}/each", *found["not_clearly_worse"]}
        assert names == {"split/busy/each", "shared/napi/each"}


def test_the_recommended_round_trip_is_the_one_in_the_table():
    found = document(made_up_run(noise=0.5, repeats=4))
    quickest = min(result["latency_us"]["p50"] for result in found["results"])
    assert found["recommendations"][1]["value"] == quickest


def test_a_result_sums_its_counts_and_takes_the_median_of_its_rates():
    one = {"layouts": ("shared",), "strategies": ("softirq",), "senders": ("each",)}
    run = made_up_run(noise=0, repeats=3, pairs=2, **one)
    (result,) = document(run)["results"]
    assert result["throughput_mbps"] == 1000
    assert result["throughput_by_pair"] == [1000, 1000]
    assert (result["packets"], result["out_of_order"], result["cq_polls"]) == (
        600_000,
        1800,
        24_000,
    )
    assert (result["cpu_us_per_packet"], result["completions_per_poll"]) == (10, 25)
    assert result["latency_us"] == {
        "samples": 60,
        "min": 100,
        "p50": 100,
        "p99": 100,
        "p999": 100,
        "max": 100.009,
    }


def test_a_cell_that_moved_nothing_is_a_result():
    found = verdicts(made_up_run(lambda cell: cell.strategy != "softirq"))
    assert found["2"] == "reversed"


def test_the_report_says_what_the_figures_are_from():
    def caveats(**node):
        return " ".join(document(made_up_run(node=node, repeats=2))["caveats"])

    assert "user-space analogues" in caveats()
    assert "emulated" not in caveats()
    assert "not hardware" not in caveats()
    assert "emulated" in caveats(emulated=True)
    assert "soft device" in caveats(device_kind="soft")
    assert "softirq had one worker" in caveats(cpus=(3,))


def test_two_runs_compare_cell_by_cell():
    after = made_up_run(lambda cell: 2 if cell.strategy == "napi" else 1, seed=1)
    rows = compare(made_up_run(strategies=("napi",)), after)
    assert {row["strategy"] for row in rows} == {"napi"}
    assert {(row["throughput"]["verdict"], row["cpu"]["verdict"]) for row in rows} == {
        ("higher", "lower")
    }
