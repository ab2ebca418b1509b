"""Turns what earlier releases saved into the current format. No other code knows of a past release.

| Format | Release | What the next one changed |
|---|---|---|
| 1 | 0.1.0 | Groups with their own algorithm, layouts read from the model, Prodigy's `s_norm` |
| 2 | 0.2.0 | The int8 codes, checksums, what a group inherits, a layout for every variable |

- `state` upgrades manifests and values, and `groups` a config's groups. A new format adds a step to
  these.
- `configs` upgrades the other arguments of a config.
- `int8` and `lists` recognize old data in containers that have no version.
- `layouts` has the layouts of format 1, and `pickles` the modules that have moved.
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
