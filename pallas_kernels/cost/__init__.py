"""The parts of the cost model that both back ends share."""
