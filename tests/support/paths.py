"""Where the tests find the checkout and their data."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
MODELS = DATA / "models"
