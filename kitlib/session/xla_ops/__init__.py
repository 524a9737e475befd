"""Parts of a training step as single operations of XLA. The host traces every operation anew in every step."""

import os

# With these, torch_xla turns float32 into bfloat16 unseen, also these operations' constants. PyTorch's then serve.
USABLE = all(os.environ.get(name, "0").lower() in ("", "0", "false") for name in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16"))
