"""A process that has this folder on its path finds this file, and the alias takes its place."""

import sys

from blockscale.te import install

del sys.modules[__name__]
install()
