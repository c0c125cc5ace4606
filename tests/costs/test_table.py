from tests.costs import table
from tests.costs.table import SHORT, Cost


def test_the_docs_show_the_budgets():
    assert table.render(table.recorded()) in table.PAGE.read_text()


def test_counts_and_memory_have_budgets_and_host_time_has_none():
    def faults(cost, setting="safeq"):
        key = "nf4", setting, SHORT
        return list(table.over_budget({key: cost}, {key: Cost(100, 2, 1, 6.5, 50)}))

    assert faults(Cost(100, 1, 0, 6.5, 900)) == faults(Cost(900, 9, 9, 9, 9), "peft") == []
    assert len(faults(Cost(101, 3, 2, 6.51, 50))) == 4
    assert "out of memory" in faults(None)[0]
