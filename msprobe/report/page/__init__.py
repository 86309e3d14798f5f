"""`report_TS.html`: one run as a single page that needs no network."""
