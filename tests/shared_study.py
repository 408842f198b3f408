"""The table of the shared fit. Other fits use its shape, so that they reuse the compiled code."""

from tests.frames import mask_at_random, simulate_visits

TRUTH = simulate_visits([6] * 200)
FRAME = mask_at_random(TRUTH)
MISSING_MASK = FRAME.isna()
