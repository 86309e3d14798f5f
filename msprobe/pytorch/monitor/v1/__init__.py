"""The parts of `TrainerMon` that `TrainerMonitorV2` does not share."""
