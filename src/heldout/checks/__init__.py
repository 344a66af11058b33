"""The tables of an assessment that follow from its scores and its forecasts' stored draws."""
