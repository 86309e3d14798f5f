"""What `TrainerMon` and `TrainerMonitorV2` measure. Each collector adds `Sample`s to one `StepSamples`."""
