"""From two dumps to verdicts and causes: align, measure, judge."""
