"""Everything that is derived from a run folder: tables, reports, exports, plots and MLflow's records."""
