"""With this folder on PYTHONPATH, a process and all that it starts have two pretend GPUs."""

import pretend_cuda

pretend_cuda.install()
