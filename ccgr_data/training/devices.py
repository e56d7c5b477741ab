from ccgr_data._runtime.devices import upload as send  # noqa: F401  MOVED
from ccgr_data.training.distributed import working_on  # noqa: F401  MOVED
