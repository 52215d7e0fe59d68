"""From graph to plan. `schedule` decides with `lowering`, `staging` and `memory`; `plan` runs."""
