"""The config files of `TrainerMon` and `TrainerMonitorV2`."""
