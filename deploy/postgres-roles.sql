-- Run once, by psql, when the database's volume is new. Each service owns one database and can enter no other.
REVOKE ALL ON DATABASE postgres, template1 FROM PUBLIC;

\getenv scheduler SCHEDULER_PASSWORD
\getenv inventory INVENTORY_PASSWORD
\getenv accelerator ACCELERATOR_PASSWORD
\getenv monitor MONITOR_PASSWORD
\getenv workflow WORKFLOW_PASSWORD
\getenv provisioner PROVISIONER_PASSWORD

SELECT
    format('CREATE ROLE %I LOGIN PASSWORD %L', name, password),
    format('CREATE DATABASE %I OWNER %I', name, name),
    format('REVOKE ALL ON DATABASE %I FROM PUBLIC', name)
FROM (VALUES
    ('refab_scheduler', :'scheduler'),
    ('refab_inventory', :'inventory'),
    ('refab_accelerator', :'accelerator'),
    ('refab_monitor', :'monitor'),
    ('refab_workflow', :'workflow'),
    ('refab_provisioner', :'provisioner')
) AS services (name, password)
\gexec
