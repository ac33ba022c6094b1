"""How boxes reach a consumer and leave it.

pipeline   what a consumer may ask
tma        a `producer` warpgroup starts the loads, and mbarriers pass the boxes
cp_async   consumers start their own loads, when `prefetch` says
"""
