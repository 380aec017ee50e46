CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO alembic_version VALUES('runtime_1');
INSERT INTO alembic_version VALUES('workflow_1');
CREATE TABLE source (
	name TEXT NOT NULL, 
	incarnation TEXT NOT NULL, 
	epoch BIGINT NOT NULL, 
	lease_until DOUBLE NOT NULL, 
	last_number BIGINT NOT NULL, 
	read_sequence BIGINT NOT NULL, 
	read_id TEXT NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO source VALUES('workflow','8cb2e1c4',1,1798228290.4880075,12,643,'scheduler/850f7d46/227');
CREATE TABLE records (
	kind TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (kind, "key")
)
 WITHOUT ROWID

;
INSERT INTO records VALUES('parts','steward/da20a929713ef851abb437d6a782dd73 000000.0000','{"links":[{"name":"first","parents":[],"kind":"job","work":"{\"job\":{\"spec\":{\"require\":[\"node=n1\"],\"command\":[\"/bin/sh\",\"-c\",\"true\"],\"folder\":\"/\"},\"export\":\"none\"}}","within":null,"category":null,"priority":0,"final":false,"done":false,"item":"","known_by":"name"},{"name":"second","parents":["first"],"kind":"job","work":"{\"job\":{\"spec\":{\"require\":[\"node=n1\"],\"command\":[\"/bin/sh\",\"-c\",\"echo begun; while [ -e /nonexistent/refab/busy ]; do sleep 0.3; done; echo done\"],\"folder\":\"/\"},\"export\":\"none\"}}","within":null,"category":null,"priority":0,"final":false,"done":false,"item":"","known_by":"name"},{"name":"third","parents":["second"],"kind":"job","work":"{\"job\":{\"spec\":{\"require\":[\"node=n1\"],\"command\":[\"/bin/sh\",\"-c\",\"true\"],\"folder\":\"/\"},\"export\":\"none\"}}","within":null,"category":null,"priority":0,"final":false,"done":false,"item":"","known_by":"name"}],"at":1798228273.542713}');
INSERT INTO records VALUES('plans','18.-1','{"draft":"steward/da20a929713ef851abb437d6a782dd73","numbers":[0,1,2],"rules":{"max_jobs":null,"submit_delay":0.0,"categories":{},"groups":{}}}');
INSERT INTO records VALUES('progress','18.-1','{"stage":"open","retry":0,"steps":1,"job_state":null,"jobs":[],"earlier":0,"exit_code":null,"reason":null,"aborted":null,"closing":false}');
INSERT INTO records VALUES('progress','18.0','{"stage":"succeeded","retry":0,"steps":1,"job_state":"succeeded","jobs":[19],"earlier":0,"exit_code":null,"reason":null,"aborted":null,"closing":false}');
INSERT INTO records VALUES('progress','18.1','{"stage":"job","retry":0,"steps":1,"job_state":"running","jobs":[20],"earlier":0,"exit_code":null,"reason":null,"aborted":null,"closing":false}');
INSERT INTO records VALUES('runtime-applied','scheduler/850f7d46','227');
INSERT INTO records VALUES('runtime-snapshot','at','1798228243.101477');
INSERT INTO records VALUES('workflows','18','{"id":"18","name":"chain","owner":"steward","namespace":"default","environment":null,"source":null,"submitted_at":1798228273.711176,"ended_at":null,"held_by":null,"epoch":0,"rescues":0,"rescue_key":"","last_change":["",0],"numbers":3,"starts":{},"warnings":[],"unix_user":"nobody"}');
CREATE TABLE outbox (
	last_number INTEGER NOT NULL, 
	at DOUBLE NOT NULL, 
	causes TEXT NOT NULL, 
	packets BLOB NOT NULL, 
	PRIMARY KEY (last_number)
);
INSERT INTO outbox VALUES(3,1798228243.101477,'{}',CAST('refab.events.core-restored.workflow.- 1 1 0 [{"specversion":"1.0","id":"workflow/8cb2e1c4/1","source":"workflow/8cb2e1c4","type":"core-restored","time":"2026-12-25T19:50:43.101477Z","data":{"core":"workflow","configuration":{"settings":{"workflow_retention":2592000.0,"workflow_rescue_nodes":250000}},"away":0.0,"parts":1}}]
refab.events.state-recorded.workflow.- 2 2 0 [{"specversion":"1.0","id":"workflow/8cb2e1c4/2","source":"workflow/8cb2e1c4","type":"state-recorded","time":"2026-12-25T19:50:43.101477Z","data":{"records":{}}}]
refab.events.step-recorded.workflow.- 3 3 0 [{"specversion":"1.0","id":"workflow/8cb2e1c4/3","source":"workflow/8cb2e1c4","type":"step-recorded","time":"2026-12-25T19:50:43.101477Z","data":{"settings":"a0c82a286819","inputs":[{"id":"workflow/8cb2e1c4/3.restored","type":"restored","data":{}}],"outputs":null,"at":"2026-12-25T19:50:43.101477Z","raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(4,1798228273.542713,'{}',CAST('refab.events.step-recorded.workflow.- 4 4 0 [{"specversion":"1.0","id":"workflow/8cb2e1c4/4","source":"workflow/8cb2e1c4","type":"step-recorded","time":"2026-12-25T19:51:13.542713Z","data":{"settings":"a0c82a286819","inputs":[{"id":"workflow/8cb2e1c4/4.0","type":"add-nodes","data":{"draft":"steward/da20a929713ef851abb437d6a782dd73","part":"000000.0000","links":[{"name":"first","parents":[],"kind":"job","work":"{\"job\":{\"spec\":{\"require\":[\"node=n1\"],\"command\":[\"/bin/sh\",\"-c\",\"true\"],\"folder\":\"/\"},\"export\":\"none\"}}","within":null,"category":null,"priority":0,"final":false,"done":false,"item":"","known_by":"name"},{"name":"second","parents":["first"],"kind":"job","work":"{\"job\":{\"spec\":{\"require\":[\"node=n1\"],\"command\":[\"/bin/sh\",\"-c\",\"echo begun; while [ -e /nonexistent/refab/busy ]; do sleep 0.3; done; echo done\"],\"folder\":\"/\"},\"export\":\"none\"}}","within":null,"category":null,"priority":0,"final":false,"done":false,"item":"","known_by":"name"},{"name":"third","parents":["second"],"kind":"job","work":"{\"job\":{\"spec\":{\"require\":[\"node=n1\"],\"command\":[\"/bin/sh\",\"-c\",\"true\"],\"folder\":\"/\"},\"export\":\"none\"}}","within":null,"category":null,"priority":0,"final":false,"done":false,"item":"","known_by":"name"}]}}],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(7,1798228273.711176,'{}',CAST('refab.events.workflow-started.workflow.- 5 5 0 [{"specversion":"1.0","id":"workflow/8cb2e1c4/5","source":"workflow/8cb2e1c4","type":"workflow-started","time":"2026-12-25T19:51:13.711176Z","cause":"workflow/8cb2e1c4/5.0","data":{"workflow":"18","name":"chain","owner":"steward","nodes":3,"rescue":false}}]
refab.events.node-job-requested.workflow.- 6 6 0 [{"specversion":"1.0","id":"workflow/8cb2e1c4/6","source":"workflow/8cb2e1c4","type":"node-job-requested","time":"2026-12-25T19:51:13.711176Z","cause":"workflow/8cb2e1c4/5.0","data":{"workflow":"18","ticket":"0:1","epoch":0,"spec":{"cpus":1,"memory_bytes":134217728,"gpus":0,"gpu_model":null,"functions":{},"device_type":null,"image":null,"local":false,"require":["node=n1"],"prefer":[],"tolerate":[],"attach":{},"spread":false,"gang":null,"on_memory_overuse":"warn","on_cpu_overuse":"warn","cpu_burst":10.0,"stdin":null,"stdout":null,"stderr":null,"append":false,"retry_output":"append","delete_logs_on_success":false,"sandbox":false,"disk_bytes":null,"inputs":[],"send_program":null,"stored_inputs":null,"outputs":[],"new_files":"none","deliver":true,"checkpoint_files":[],"checkpoint_signal":null,"checkpoint_exit_code":null,"credentials":{},"conda":null,"container":null,"command":["/bin/sh","-c","true"],"folder":"/","name":"first","array":null,"time_limit":null,"estimate":null,"retries":0,"priority":0,"rerun":true,"hold":false,"terminal":null,"after":[],"variables":{"REFAB_WORKFLOW_ID":"18","REFAB_WORKFLOW_NODE":"first","REFAB_WORKFLOW_STATUS":"0","REFAB_FAILED_NODES":"0","REFAB_RETRY":"0"},"templated":false},"environment":null,"owner":"steward","unix_user":"nobody","namespace":"default","id":null}}]
refab.events.step-recorded.workflow.- 7 7 0 [{"specversion":"1.0","id":"workflow/8cb2e1c4/7","source":"workflow/8cb2e1c4","type":"step-recorded","time":"2026-12-25T19:51:13.711176Z","data":{"settings":"a0c82a286819","inputs":[{"id":"workflow/8cb2e1c4/5.0","type":"start-workflow","data":{"id":"18","draft":"steward/da20a929713ef851abb437d6a782dd73","nodes":3,"name":"chain","owner":"steward","unix_user":"nobody","namespace":"default","environment":null,"rules":{"max_jobs":null,"submit_delay":0.0,"categories":{},"groups":{}},"source":null,"hold":false}}],"outputs":["workflow/8cb2e1c4/5","workflow/8cb2e1c4/6"],"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(8,1798228274.310945,'{"scheduler/850f7d46": 208}',CAST('refab.events.step-recorded.workflow.- 8 8 0 [{"specversion":"1.0","id":"workflow/8cb2e1c4/8","source":"workflow/8cb2e1c4","type":"step-recorded","time":"2026-12-25T19:51:14.310945Z","data":{"settings":"a0c82a286819","inputs":["scheduler/850f7d46/208"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(10,1798228274.904497,'{"scheduler/850f7d46": 216}',CAST('refab.events.node-job-requested.workflow.- 9 9 0 [{"specversion":"1.0","id":"workflow/8cb2e1c4/9","source":"workflow/8cb2e1c4","type":"node-job-requested","time":"2026-12-25T19:51:14.904497Z","cause":"scheduler/850f7d46/216","data":{"workflow":"18","ticket":"1:1","epoch":0,"spec":{"cpus":1,"memory_bytes":134217728,"gpus":0,"gpu_model":null,"functions":{},"device_type":null,"image":null,"local":false,"require":["node=n1"],"prefer":[],"tolerate":[],"attach":{},"spread":false,"gang":null,"on_memory_overuse":"warn","on_cpu_overuse":"warn","cpu_burst":10.0,"stdin":null,"stdout":null,"stderr":null,"append":false,"retry_output":"append","delete_logs_on_success":false,"sandbox":false,"disk_bytes":null,"inputs":[],"send_program":null,"stored_inputs":null,"outputs":[],"new_files":"none","deliver":true,"checkpoint_files":[],"checkpoint_signal":null,"checkpoint_exit_code":null,"credentials":{},"conda":null,"container":null,"command":["/bin/sh","-c","echo begun; while [ -e /nonexistent/refab/busy ]; do sleep 0.3; done; echo done"],"folder":"/","name":"second","array":null,"time_limit":null,"estimate":null,"retries":0,"priority":0,"rerun":true,"hold":false,"terminal":null,"after":[],"variables":{"REFAB_WORKFLOW_ID":"18","REFAB_WORKFLOW_NODE":"second","REFAB_WORKFLOW_STATUS":"0","REFAB_FAILED_NODES":"0","REFAB_RETRY":"0"},"templated":false},"environment":null,"owner":"steward","unix_user":"nobody","namespace":"default","id":null}}]
refab.events.step-recorded.workflow.- 10 10 0 [{"specversion":"1.0","id":"workflow/8cb2e1c4/10","source":"workflow/8cb2e1c4","type":"step-recorded","time":"2026-12-25T19:51:14.904497Z","data":{"settings":"a0c82a286819","inputs":["scheduler/850f7d46/216"],"outputs":["workflow/8cb2e1c4/9","workflow/8cb2e1c4/9"],"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(11,1798228275.079846,'{"scheduler/850f7d46": 222}',CAST('refab.events.step-recorded.workflow.- 11 11 0 [{"specversion":"1.0","id":"workflow/8cb2e1c4/11","source":"workflow/8cb2e1c4","type":"step-recorded","time":"2026-12-25T19:51:15.079846Z","data":{"settings":"a0c82a286819","inputs":["scheduler/850f7d46/222"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(12,1798228275.297563,'{"scheduler/850f7d46": 227}',CAST('refab.events.step-recorded.workflow.- 12 12 0 [{"specversion":"1.0","id":"workflow/8cb2e1c4/12","source":"workflow/8cb2e1c4","type":"step-recorded","time":"2026-12-25T19:51:15.297563Z","data":{"settings":"a0c82a286819","inputs":["scheduler/850f7d46/227"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
CREATE TABLE ended_workflows (
	id INTEGER NOT NULL, 
	ended_at DOUBLE NOT NULL, 
	summary TEXT NOT NULL, 
	records TEXT NOT NULL, 
	PRIMARY KEY (id)
);
CREATE INDEX ix_ended_workflows_ended_at ON ended_workflows (ended_at);
