"""What the layer accepts."""

import torch

MAX_EXPERTS = 1024
MAX_TOP_K = 32
MAX_GROUPS = 32
MAX_LORA_RANK = 512
MAX_TOKENS = 1 << 20
# A larger batch goes through the layer in pieces of so many, which bounds the scratch memory.
PIECE_TOKENS = 1 << 17
MAX_BATCHED_ROWS = 1 << 22  # E·M; the offset of a row's scales has 32 bits

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# Between the stages, values of these dtypes carry scales, which bring the largest to this.
SCALED_RANGE = {FP8: FP8_MAX, torch.float16: 32768.0}
# A dynamic scale never goes below this, so that a row of zeros divides by something.
MIN_SCALE = 1e-30
# The same for the sum of a token's scores.
MIN_SCORE_SUM = torch.finfo(torch.float32).tiny
# An unbounded score takes an infinite logit as this, so that it can be renormalised.
MAX_LOGIT = torch.finfo(torch.float32).max
SCALE_BLOCK_SIZES = (32, 64, 128)
