"""Checking results: where two graphs part ways, and which rewrite made them."""

from nnkit.diagnose.comparison import Comparison, Row, compare
from nnkit.diagnose.verification import VerificationError, verify
