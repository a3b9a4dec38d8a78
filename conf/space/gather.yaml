defaults: [graph_ops]
