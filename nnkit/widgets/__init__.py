"""The workbench: four panels around a live picture. They only call the API and show what it returns."""

from nnkit.widgets.workbench import Workbench, explore
