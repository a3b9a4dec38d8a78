# Learns from all cases at once, starting from the incumbents and seeds. Without budget.configs, it stops once more
# configs have ceased to pay, or at 400.
name: guided
