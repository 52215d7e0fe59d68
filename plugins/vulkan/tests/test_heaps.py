"""The memory types of kinds of GPU that CI does not have."""

from opdock_vulkan.heaps import CACHED, LOCAL, MAPPABLE, Heaps, MemoryType

GIB, DEVICE_COHERENT = 1 << 30, 0x40


def heaps(sizes, *types, integrated):
    return Heaps([MemoryType(at, *each) for at, each in enumerate(types)], sizes, integrated)


def indices(heaps, use):
    return [choice.index for choice in heaps.choices(use)]


def test_a_discrete_gpu_keeps_its_small_window_for_inputs():
    card = heaps(
        [8 * GIB, 32 * GIB, GIB // 4],
        *((1, 0), (2, LOCAL | MAPPABLE), (0, LOCAL), (1, MAPPABLE), (1, MAPPABLE | CACHED)),
        (0, LOCAL | DEVICE_COHERENT),
        integrated=False,
    )
    assert indices(card, "weight") == [2, 1]
    assert indices(card, "input") == [1, 3, 4]
    assert indices(card, "output")[0] == indices(card, "staging")[0] == 4
    assert [card.mapped(use) for use in ("state", "input", "output")] == [False, True, True]
    assert card.free({0: GIB}, {}) == 7 * GIB
    assert card.free({0: GIB}, {0: 2 * GIB}) == 2 * GIB


def test_an_integrated_gpu_goes_on_past_its_carve_out():
    chip = heaps(
        [GIB // 2, 16 * GIB],
        *((0, LOCAL), (1, MAPPABLE), (0, LOCAL | MAPPABLE), (1, MAPPABLE | CACHED)),
        integrated=True,
    )
    assert indices(chip, "weight") == [2, 1, 3]
    assert chip.mapped("weight")
    assert chip.free({}, {}) == 16 * GIB + GIB // 2


def test_a_large_carve_out_that_does_not_map_is_staged():
    types = (0, LOCAL), (1, MAPPABLE), (2, LOCAL | MAPPABLE)
    chip = heaps([96 * GIB, 16 * GIB, GIB // 4], *types, integrated=True)
    assert not chip.mapped("weight")
    assert chip.free({}, {}) == 96 * GIB
