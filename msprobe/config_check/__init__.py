"""mindstudio-probe's `config_check` and `ConfigChecker`, on top of `config/setups/` and `comparison/setups/`."""
