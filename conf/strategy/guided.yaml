# Learns from all cases at once, starting from the incumbents. 96 configs unless budget.configs is set.
name: guided
