from dnnc.api.compiled import Compiled, compile
from dnnc.api.loading import load, parse
from dnnc.errors import Error
