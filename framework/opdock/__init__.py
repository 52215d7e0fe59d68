from opdock import dtypes
from opdock.dtypes import DType
from opdock.errors import FallbackWarning, InputError, OpdockError
from opdock.storage import Weight
