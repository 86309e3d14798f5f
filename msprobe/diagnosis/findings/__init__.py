"""From judged tables to the findings and the summary of a run."""
