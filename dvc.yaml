# Written from params.yaml by `vendimia run` and `vendimia sync`. Stages that you add are kept.
stages:
  download:
    foreach:
      grape: {dataset: grape}
      logos: {dataset: logos}
    do:
      cmd: vendimia stage ingest ${item.dataset}
      params:
        - datasets.${item.dataset}.source
        - datasets.${item.dataset}.part
        - datasets.${item.dataset}.layout
        - datasets.${item.dataset}.columns
        - datasets.${item.dataset}.group_pattern
        - datasets.${item.dataset}.classes
        - datasets.${item.dataset}.few_shot
        - datasets.${item.dataset}.rename
        - inputs.json: [code.ingest, 'sources.${item.dataset}']
      outs:
        - data/${item.dataset}/originals: {persist: true}
        - data/${item.dataset}/files.parquet: {persist: true}
  prepare:
    foreach:
      grape: {dataset: grape}
      logos: {dataset: logos}
    do:
      cmd: vendimia stage prepare ${item.dataset}
      deps:
        - data/${item.dataset}/originals
      params:
        - inputs.json: [code.prepare]
      outs:
        - data/${item.dataset}/shards: {persist: true}
  group:
    foreach:
      grape: {dataset: grape}
      logos: {dataset: logos}
    do:
      cmd: vendimia stage group ${item.dataset}
      deps:
        - data/${item.dataset}/files.parquet
        - data/${item.dataset}/shards
      params:
        - datasets.${item.dataset}.split
        - datasets.${item.dataset}.classes
        - datasets.${item.dataset}.few_shot
        - inputs.json: [code.group, 'group_network.${item.dataset}']
      outs:
        - data/${item.dataset}/links.parquet
  split:
    foreach:
      grape: {dataset: grape}
      logos: {dataset: logos}
    do:
      cmd: vendimia stage split ${item.dataset}
      deps:
        - data/${item.dataset}/files.parquet
        - data/${item.dataset}/shards
        - data/${item.dataset}/links.parquet
      params:
        - seed
        - datasets.${item.dataset}.split
        - datasets.${item.dataset}.classes
        - datasets.${item.dataset}.few_shot
        - datasets.${item.dataset}.rename
        - inputs.json: [code.split]
      outs:
        - data/${item.dataset}/placed.parquet
        - ledgers/${item.dataset}.csv: {cache: false, persist: true}
  oversample:
    foreach:
      grape: {dataset: grape}
      logos: {dataset: logos}
    do:
      cmd: vendimia stage oversample ${item.dataset}
      deps:
        - data/${item.dataset}/placed.parquet
      params:
        - datasets.${item.dataset}.balance
        - inputs.json: [code.oversample]
      outs:
        - data/${item.dataset}/manifest.parquet
        - data/${item.dataset}/examples.parquet
  race:
    foreach:
      grape: {dataset: grape}
      logos: {dataset: logos}
    do:
      cmd: vendimia stage race ${item.dataset}
      deps:
        - data/${item.dataset}/examples.parquet
        - data/${item.dataset}/shards
      params:
        - seed
        - datasets.${item.dataset}.filters
        - datasets.${item.dataset}.budget
        - datasets.${item.dataset}.speed
        - datasets.${item.dataset}.gpu_speed
        - datasets.${item.dataset}.preset
        - datasets.${item.dataset}.only
        - inputs.json: [code.race, 'entrants.${item.dataset}']
      outs:
        - runs/${item.dataset}/race/estimates.json
        - runs/${item.dataset}/race/trials.json: {persist: true}
        - runs/${item.dataset}/standings.json
        - runs/${item.dataset}/orders
  train:
    foreach:
      grape-mobilenet: {dataset: grape, candidate: mobilenet}
      grape-siglip2: {dataset: grape, candidate: siglip2}
      logos-mobilenet: {dataset: logos, candidate: mobilenet}
      logos-siglip2: {dataset: logos, candidate: siglip2}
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
        - datasets.${item.dataset}.classes
        - datasets.${item.dataset}.few_shot
        - datasets.${item.dataset}.rename
        - inputs.json: [code.train, 'weights.${item.candidate}']
      outs:
        - runs/${item.dataset}/candidates/${item.candidate}
  select:
    foreach:
      grape: {dataset: grape}
      logos: {dataset: logos}
    do:
      cmd: vendimia stage select ${item.dataset}
      deps:
        - runs/${item.dataset}/candidates
        - runs/${item.dataset}/standings.json
      params:
        - datasets.${item.dataset}.unsure
        - datasets.${item.dataset}.choice
        - inputs.json: [code.select]
      outs:
        - models/${item.dataset}
        - plots/${item.dataset}: {cache: false}
      metrics:
        - metrics/${item.dataset}.json: {cache: false}
plots:
  - grape-accuracy: {x: step, y: {plots/grape/curves.csv: [train_accuracy, val_accuracy]}}
  - grape-loss: {x: step, y: {plots/grape/curves.csv: [train_loss, val_loss]}}
  - grape-confusion: {template: confusion, x: predicted, y: {plots/grape/confusion.csv: actual}}
  - logos-accuracy: {x: step, y: {plots/logos/curves.csv: [train_accuracy, val_accuracy]}}
  - logos-loss: {x: step, y: {plots/logos/curves.csv: [train_loss, val_loss]}}
  - logos-confusion: {template: confusion, x: predicted, y: {plots/logos/confusion.csv: actual}}
artifacts:
  grape: {path: models/grape, type: model}
  logos: {path: models/logos, type: model}
