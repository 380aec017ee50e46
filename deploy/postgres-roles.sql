-- Gives each service a role that owns one database and can enter no other.
-- PostgreSQL's image runs this with psql on a new volume. `make deploy` and `make restore` run it again, so that an
-- older volume gets what it lacks. It must therefore be safe to repeat.
REVOKE ALL ON DATABASE postgres, template1 FROM PUBLIC;

\getenv scheduler SCHEDULER_PASSWORD
\getenv inventory INVENTORY_PASSWORD
\getenv accelerator ACCELERATOR_PASSWORD
\getenv monitor MONITOR_PASSWORD
\getenv workflow WORKFLOW_PASSWORD
\getenv provisioner PROVISIONER_PASSWORD
\getenv gateway GATEWAY_PASSWORD

-- \gexec runs each value of the result as a statement, and skips those that are NULL.
SELECT
    CASE WHEN name NOT IN (SELECT rolname FROM pg_roles) THEN format('CREATE ROLE %I', name) END,
    format('ALTER ROLE %I LOGIN PASSWORD %L', name, password),
    CASE WHEN name NOT IN (SELECT datname FROM pg_database) THEN format('CREATE DATABASE %I', name) END,
    format('ALTER DATABASE %I OWNER TO %I', name, name),
    format('REVOKE ALL ON DATABASE %I FROM PUBLIC', name)
FROM (VALUES
    ('refab_scheduler', :'scheduler'),
    ('refab_inventory', :'inventory'),
    ('refab_accelerator', :'accelerator'),
    ('refab_monitor', :'monitor'),
    ('refab_workflow', :'workflow'),
    ('refab_provisioner', :'provisioner'),
    ('refab_gateway', :'gateway')
) AS services (name, password)
\gexec
