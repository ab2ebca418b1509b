"""Turns what earlier releases saved into the current format. No other code knows of a past release.

| Format | Release | What the next one changed |
|---|---|---|
| 1 | 0.1.0 | Groups with their own algorithm, layouts read from the model, Prodigy's `s_norm` |
| 2 | 0.2.0 | The int8 codes, checksums, what a group inherits, a layout for every variable |

A new format raises `FORMAT_VERSION`, changes the schemas, and adds one step to `state` or `groups`.
"""

from tf_optim.saving.migration import pickles
from tf_optim.saving.migration.configs import upgrade_config
from tf_optim.saving.migration.groups import upgrade_groups
from tf_optim.saving.migration.int8 import upgrade_assigned, upgrade_when_restored
from tf_optim.saving.migration.lists import readings_of_list
from tf_optim.saving.migration.state import upgrade_manifest, upgrade_values

__all__ = [
    "readings_of_list",
    "upgrade_assigned",
    "upgrade_config",
    "upgrade_groups",
    "upgrade_manifest",
    "upgrade_values",
    "upgrade_when_restored",
]

pickles.register_old_modules()
