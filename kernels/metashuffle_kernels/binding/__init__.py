"""A call's launches, packed once for the CUDA driver, so that later calls only fill in addresses.

Building the launches and handing them to Triton takes the host several times as long as starting
them. Yet from one call to the next of the same size, and from one layer to the next of the same
form, only addresses change. So a chain is built once on `stand_ins`, whose addresses tell which
tensor a pointer goes into; `arguments` lays it out as Triton's launcher would; and `chain` starts
it through the `driver`, in an eager call as one of its `graphs`.
"""
