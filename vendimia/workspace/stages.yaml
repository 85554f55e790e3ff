# Written from params.yaml by `vendimia run` and `vendimia sync`. Stages that you add are kept.
stages:
  ingest:
    do:
      cmd: vendimia stage ingest ${item.dataset}
      deps: ["${item.source}"]
      params: &ingest-params
        - datasets.${item.dataset}.source
        - datasets.${item.dataset}.group_pattern
        - datasets.${item.dataset}.rename
        - inputs.json: [code.ingest, "sources.${item.dataset}"]
      outs: &ingest-outs
        - data/${item.dataset}/originals: {persist: true}
        - data/${item.dataset}/files.parquet: {persist: true}
  download:
    do:
      desc: Ingest from a source that DVC cannot watch. Vendimia notes its changes in inputs.json.
      cmd: vendimia stage ingest ${item.dataset}
      params: *ingest-params
      outs: *ingest-outs
  prepare:
    do:
      cmd: vendimia stage prepare ${item.dataset}
      deps: ["data/${item.dataset}/originals"]
      params:
        - inputs.json: [code.prepare]
      outs:
        - data/${item.dataset}/shards: {persist: true}
  split:
    do:
      cmd: vendimia stage split ${item.dataset}
      deps: ["data/${item.dataset}/files.parquet", "data/${item.dataset}/shards"]
      params:
        - seed
        - datasets.${item.dataset}.split
        - inputs.json: [code.split]
      outs:
        - data/${item.dataset}/placed.parquet
        - ledgers/${item.dataset}.csv: {cache: false, persist: true}
  oversample:
    do:
      cmd: vendimia stage oversample ${item.dataset}
      deps: ["data/${item.dataset}/placed.parquet"]
      params:
        - datasets.${item.dataset}.balance
        - inputs.json: [code.split]
      outs: ["data/${item.dataset}/manifest.parquet", "data/${item.dataset}/examples.parquet"]
  plan:
    do:
      cmd: vendimia stage plan ${item.dataset}
      deps: ["data/${item.dataset}/examples.parquet"]
      params:
        - datasets.${item.dataset}.budget
        - datasets.${item.dataset}.speed
        - datasets.${item.dataset}.gpu_speed
        - datasets.${item.dataset}.preset
        - datasets.${item.dataset}.only
        - inputs.json: [code.race, "entrants.${item.dataset}"]
      outs: ["runs/${item.dataset}/race/estimates.json", "runs/${item.dataset}/race/plans"]
  trial:
    do:
      cmd: vendimia stage trial ${item.dataset} ${item.candidate}
      deps:
        - data/${item.dataset}/examples.parquet
        - data/${item.dataset}/shards
        - runs/${item.dataset}/race/plans/${item.candidate}.json
      params: &trial-params
        - seed
        - candidates.${item.candidate}
        - datasets.${item.dataset}.filters
        - datasets.${item.dataset}.unsure
        - inputs.json: [code.train, code.race, "weights.${item.candidate}"]
      outs: ["runs/${item.dataset}/race/trials/${item.candidate}.json"]
  refine:
    do:
      cmd: vendimia stage refine ${item.dataset} ${item.candidate}
      deps:
        - data/${item.dataset}/examples.parquet
        - data/${item.dataset}/shards
        - runs/${item.dataset}/race/estimates.json
        - runs/${item.dataset}/race/trials
      params: *trial-params
      outs: ["runs/${item.dataset}/race/refinements/${item.candidate}.json"]
  race:
    do:
      cmd: vendimia stage race ${item.dataset}
      deps: ["runs/${item.dataset}/race"]
      params:
        - inputs.json: [code.race]
      outs: ["runs/${item.dataset}/orders", "runs/${item.dataset}/standings.json"]
  train:
    do:
      cmd: vendimia stage train ${item.dataset} ${item.candidate}
      deps:
        - data/${item.dataset}/examples.parquet
        - data/${item.dataset}/shards
        - runs/${item.dataset}/orders/${item.candidate}.json
      params:
        - seed
        - candidates.${item.candidate}
        - datasets.${item.dataset}.filters
        - datasets.${item.dataset}.unsure
        - inputs.json: [code.train, "weights.${item.candidate}"]
      outs: ["runs/${item.dataset}/candidates/${item.candidate}"]
  select:
    do:
      cmd: vendimia stage select ${item.dataset}
      deps: ["runs/${item.dataset}/candidates", "runs/${item.dataset}/standings.json"]
      params:
        - inputs.json: [code.select]
      outs:
        - models/${item.dataset}
        - plots/${item.dataset}: {cache: false}
      metrics:
        - metrics/${item.dataset}.json: {cache: false}
