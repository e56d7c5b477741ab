"""Each GPU's random generator."""

import torch

from tests.cudasim.state import GPUS, device_of, gpu_named

CpuGenerator, _gpu_of_generator = torch.Generator, {}
generators = [CpuGenerator().manual_seed(gpu) for gpu in range(GPUS)]


class _AnyGenerator(type(CpuGenerator)):
    def __instancecheck__(cls, value):
        return isinstance(value, CpuGenerator)


class Generator(metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        generator = CpuGenerator()
        _gpu_of_generator[generator._cdata] = gpu_named(device)
        return generator


def with_random_state(gpu, run, *args):
    host = torch.default_generator.get_state()
    torch.default_generator.set_state(generators[gpu].get_state())
    try:
        return run(*args)
    finally:
        generators[gpu].set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host)


def check_generator(generator, gpu):
    if (_gpu_of_generator.get(generator._cdata) is None) != (gpu is None):
        raise RuntimeError(f"Expected a '{device_of(gpu).type}' device type for generator")
