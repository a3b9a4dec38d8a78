defaults: [graph_reductions]
