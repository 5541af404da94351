"""System identification: records, models of plants, how they are fitted, chosen and judged."""
