product: ${oc.select:kernel._products.${kernel.mode},${kernel.mode}}
gemm: [up, down]
M: [16, 1024, 8192]
