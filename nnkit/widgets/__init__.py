"""The workbench: panels around a live picture. They only call the API and show what it returns.

A `State` holds every setting and choice, and all that is `Shown` follows from it. A control asks the
`Session` for a change of state, and the `Console` sends the outcome to the browser.
"""

from nnkit.widgets.workbench import Workbench, explore
