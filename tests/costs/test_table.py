from tests.costs import table
from tests.costs.table import SHORT, Cost


def test_the_docs_show_the_budgets():
    assert table.render(table.recorded()) in table.PAGE.read_text()


def test_counts_and_memory_have_budgets_and_host_time_has_none():
    def faults(cost, setting="safeq"):
        key = "nf4", setting, SHORT
        return list(table.over_budget({key: cost}, {key: Cost(100, 2, 30, 1, 6.5, 50, 0.1)}))

    assert not faults(Cost(100, 1, 30, 0, 6.5, 900, 0.9))
    assert not faults(Cost(900, 9, 90, 9, 9, 9, 0), "peft")
    assert len(faults(Cost(101, 3, 31, 2, 6.51, 50, 0.1))) == 5
    assert "out of memory" in faults(None)[0]
