import pytest

from benchmarks.layers import catalog
from benchmarks.layers.cases import FORMATS, HELD_OUT, PRECISIONS, Case

GPU_CASES = catalog.layers(on_gpu=True, quick=False)


@pytest.mark.parametrize("on_gpu", [True, False])
def test_a_label_spells_out_its_case(on_gpu):
    for case in [*catalog.layers(on_gpu, quick=False), *catalog.experts(on_gpu)]:
        assert Case.parse(case.group, case.label) == case


@pytest.mark.parametrize("label", ["", "8B 64>64 nf5 bf16", "8B 64>64 nf4 bf16 x1 r8"])
def test_a_bad_label_is_refused_with_an_example(label):
    with pytest.raises(ValueError, match="is not a case like"):
        Case.parse("forward", label)


@pytest.mark.parametrize("group", ["forward", "training"])
def test_every_size_and_option_is_covered(group):
    cases = [case for case in GPU_CASES if case.group == group]
    assert {c.model for c in cases} == {"135M", "1B", "8B", "70B", "Qwen2.5-7B", "head", HELD_OUT}
    assert {c.format for c in cases} == set(FORMATS)
    assert {c.precision for c in cases} >= set(PRECISIONS) - {"bf16", "autocast"}
    assert {c.rank for c in cases} >= {0, 8, 16, 64, 128}
    assert any(c.bias for c in cases) and any(c.functional for c in cases)
    assert any(c.rows > 1 and c.rows % 2 for c in cases)


def test_the_quick_cases_come_first():
    quick = catalog.layers(on_gpu=True, quick=True)
    assert GPU_CASES[: len(quick)] == quick


def test_held_out_shapes_repeat_and_are_not_tuned_on():
    held_out = list(catalog.held_out(on_gpu=True))
    assert held_out == list(catalog.held_out(on_gpu=True))
    tuned = {(c.in_features, c.out_features) for c in GPU_CASES if c.model != HELD_OUT}
    assert not tuned & {(c.in_features, c.out_features) for c in held_out}
