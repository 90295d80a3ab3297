import pytest

import fp8kit
from tests.conftest import ON_DECODED, ON_HOPPER, ON_PORTABLE_SLOWLY, ON_REFERENCE, ON_REFERENCE_GPU


@pytest.fixture(params=[ON_REFERENCE, ON_REFERENCE_GPU, ON_PORTABLE_SLOWLY, ON_DECODED, ON_HOPPER])
def device(request):
    """A layer is many launches, so Triton's interpreter waits for `make test-targets`."""
    backend, fp8_units, device = request.param
    with fp8kit.use_backend(backend, fp8_units=fp8_units):
        yield device
