"""The pass that grows a fusion around each product."""
