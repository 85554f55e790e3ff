# Deploys the flows to a work pool whose workers have Vendimia installed and can reach the workspace:
#   VENDIMIA_WORKSPACE=/path/on/the/worker VENDIMIA_TIMEZONE=Europe/Madrid prefect deploy --all
# Without VENDIMIA_TIMEZONE, the schedule is in UTC.
name: vendimia

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $VENDIMIA_WORKSPACE }}"

deployments:
  - name: nightly
    entrypoint: vendimia.flows.retrain.retrain
    schedules:
      - cron: "0 2 * * *"
        timezone: "{{ $VENDIMIA_TIMEZONE }}"
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW
    work_pool:
      name: vendimia

  - name: on-demand
    entrypoint: vendimia.flows.catalog.catalog
    work_pool:
      name: vendimia
