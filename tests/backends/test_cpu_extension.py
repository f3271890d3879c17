"""The C++ boundary refuses every array that the kernels would misread."""

import numpy as np
import pytest

from fastflow import _cpu
from fastflow.common.weight_cache import weight_cache
from fastflow.sampler.plans import plan
from tests.heads import random_model


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FAULTS = {
    "short": lambda array: np.ascontiguousarray(array[..., :-1]),
    "long": lambda array: np.concatenate([array, array], axis=-1),
    "extra axis": lambda array: array[None, None],
    "no axis": lambda array: np.zeros((), array.dtype),
    "float16": lambda array: array.astype(np.float16),
    "integers": lambda array: array.view(f"i{array.itemsize}"),
    "byte order": lambda array: array.astype(array.dtype.newbyteorder()),
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "backwards": lambda array: array[::-1],
    "broadcast": lambda array: np.broadcast_to(array[:1], array.shape),
    "misaligned": misaligned,
    "None": lambda array: None,
}
every_fault = pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
REFUSED = (TypeError, ValueError, IndexError)


def sampler_arguments(model):
    """What the backend builds a sampler from."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_cpu, "Sampler", lambda *arguments: arguments)
        given = plan(weight_cache(model.head), "heun", 2, "cpu", "auto").backend.sampler
    names = "isa", "half", "anchored", "sizes", "start", "arrays", "hidden"
    return dict(zip(names, given, strict=True))


@pytest.fixture(scope="module")
def arguments():
    return sampler_arguments(random_model((2, 3), 37))


def build(arguments, **changes):
    return _cpu.Sampler(*(arguments | changes).values())


def inputs():
    return [np.ones(shape, np.float32) for shape in ((3, 37), (3, 5), (4, 5))]


@every_fault
def test_a_bad_weight_is_refused(arguments, fault):
    arrays, hidden = arguments["arrays"], arguments["hidden"]
    for name, array in arrays.items():
        if name == "gate_weight" and fault in (FAULTS["short"], FAULTS["long"]):
            continue  # that is a head for other features
        with pytest.raises(REFUSED):
            build(arguments, arrays=arrays | {name: fault(array)})
    for i, array in enumerate(hidden):
        with pytest.raises(REFUSED):
            build(arguments, hidden=[*hidden[:i], fault(array), *hidden[i + 1 :]])


@pytest.mark.parametrize("sizes", [(), (1, 4), (-2, 7), (2, 2), (2**31 - 1, 2**31 - 1, 7)], ids=str)
def test_bad_sizes_are_refused(arguments, sizes):
    with pytest.raises(ValueError):
        build(arguments, sizes=sizes)


def test_only_an_anchored_program_may_lack_the_unet(arguments):
    for changes in ({"hidden": arguments["hidden"][:3]}, {"hidden": [], "anchored": False}):
        with pytest.raises(ValueError, match="four hidden weights, or none and an anchor"):
            build(arguments, **changes)


@pytest.mark.parametrize("row, anchored", [(0, True), (1, False)])
def test_a_net_that_cannot_be_held_is_refused(arguments, row, anchored):
    table = arguments["arrays"]["table"].copy()
    table[row, -1] = 0
    with pytest.raises(ValueError, match="only an anchored program can hold"):
        build(arguments, anchored=anchored, arrays=arguments["arrays"] | {"table": table})


@every_fault
def test_a_bad_array_is_refused_without_the_unet(arguments, fault):
    arrays = {name: arguments["arrays"][name] for name in ("inverse_temperature", "table")}
    for name, array in arrays.items():
        with pytest.raises(REFUSED):
            build(arguments, hidden=[], arrays=arrays | {name: fault(array)})
    sampler = build(arguments, hidden=[], arrays=arrays)
    for i, array in enumerate(inputs()):
        if i or fault not in (FAULTS["short"], FAULTS["long"]):  # features may have any width
            with pytest.raises(REFUSED):
                sampler.run(*inputs()[:i], fault(array), *inputs()[i + 1 :], 1)


def test_an_unknown_instruction_set_is_refused(arguments):
    with pytest.raises(ValueError, match="cannot run that instruction set"):
        build(arguments, isa="mmx")


@every_fault
def test_a_bad_input_is_refused(arguments, fault):
    sampler = build(arguments)
    for i, array in enumerate(inputs()):
        with pytest.raises(REFUSED):
            sampler.run(*inputs()[:i], fault(array), *inputs()[i + 1 :], 1)


def test_inputs_must_agree(arguments):
    sampler, (features, logits, noise) = build(arguments), inputs()
    assert sampler.run(features, logits, noise, 1)[0].shape == (3, 4, 5)
    assert sampler.run(features[:0], logits[:0], noise, 1)[0].shape == (0, 4, 5)
    with pytest.raises(ValueError, match="logits has the wrong shape"):
        sampler.run(features, logits[:2], noise, 1)
    with pytest.raises(ValueError, match="noise has the wrong shape"):
        sampler.run(features, logits, np.stack([noise] * 2), 1)
    with pytest.raises(TypeError, match="features must be a contiguous float32"):
        sampler.run(np.asfortranarray(features), logits, noise, 1)
    for draws, threads in ((0, 1), (4, 0)):
        with pytest.raises(ValueError, match="at least one draw and one thread"):
            sampler.run(features, logits, noise[:draws], threads)
