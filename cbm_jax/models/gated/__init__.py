"""The family of models whose concepts lie behind gates: CF-CBM and CDM."""
