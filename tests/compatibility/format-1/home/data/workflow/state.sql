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
INSERT INTO source VALUES('workflow','1618584a',1,-1798204277.4299874,14,248,'scheduler/47093081/102');
CREATE TABLE records (
	kind TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (kind, "key")
)
 WITHOUT ROWID

;
INSERT INTO records VALUES('parts','steward/8992b25cd6755b03281d484f88d7d78e 000000.0000','{"links":[{"name":"first","parents":[],"kind":"job","work":"{\"job\":{\"spec\":{\"command\":[\"/bin/sh\",\"-c\",\"echo one\"],\"folder\":\"/\"},\"export\":\"none\"}}","within":null,"category":null,"priority":0,"final":false,"done":false},{"name":"second","parents":["first"],"kind":"job","work":"{\"job\":{\"spec\":{\"command\":[\"/bin/sh\",\"-c\",\"exit 1\"],\"folder\":\"/\"},\"export\":\"none\"}}","within":null,"category":null,"priority":0,"final":false,"done":false},{"name":"third","parents":["second"],"kind":"job","work":"{\"job\":{\"spec\":{\"command\":[\"/bin/sh\",\"-c\",\"true\"],\"folder\":\"/\"},\"export\":\"none\"}}","within":null,"category":null,"priority":0,"final":false,"done":false}],"at":1798204273.71279}');
INSERT INTO records VALUES('plans','6.-1','{"draft":"steward/8992b25cd6755b03281d484f88d7d78e","numbers":[0,1,2],"rules":{"max_jobs":null,"submit_delay":0.0,"categories":{},"groups":{}}}');
INSERT INTO records VALUES('progress','6.-1','{"stage":"failed","retry":0,"steps":1,"job_state":null,"jobs":[],"earlier":0,"exit_code":null,"reason":{"code":"node-failed","message":"the node second failed: job 8: exited with 1 on n1"},"aborted":null,"closing":false}');
INSERT INTO records VALUES('progress','6.0','{"stage":"succeeded","retry":0,"steps":1,"job_state":"succeeded","jobs":[7],"earlier":0,"exit_code":null,"reason":null,"aborted":null,"closing":false}');
INSERT INTO records VALUES('progress','6.1','{"stage":"failed","retry":0,"steps":1,"job_state":"failed","jobs":[8],"earlier":0,"exit_code":null,"reason":{"code":"exit-code","message":"job 8: exited with 1 on n1"},"aborted":null,"closing":false}');
INSERT INTO records VALUES('runtime-applied','scheduler/47093081','102');
INSERT INTO records VALUES('runtime-snapshot','at','1798204269.56462');
INSERT INTO records VALUES('workflows','6','{"id":"6","name":"chain","owner":"steward","namespace":"default","environment":"9689588afd7211ca843e1673a828374ea3b2188320039affb12012d5fb7c330a","source":null,"submitted_at":1798204273.754796,"ended_at":1798204273.984687,"held_by":null,"epoch":0,"rescues":0,"rescue_key":"","last_change":["",0],"numbers":3,"starts":{},"warnings":[],"unix_user":"nobody"}');
CREATE TABLE outbox (
	last_number INTEGER NOT NULL, 
	at DOUBLE NOT NULL, 
	causes TEXT NOT NULL, 
	packets BLOB NOT NULL, 
	PRIMARY KEY (last_number)
);
INSERT INTO outbox VALUES(3,1798204269.56462,'{}',CAST('refab.events.core-restored.workflow.- 1 1 0 [{"specversion":"1.0","id":"workflow/1618584a/1","source":"workflow/1618584a","type":"core-restored","time":"2026-12-25T13:11:09.564620Z","data":{"core":"workflow","configuration":{"settings":{"workflow_retention":2592000.0,"workflow_rescue_nodes":250000}},"away":0.0,"parts":1}}]
refab.events.state-recorded.workflow.- 2 2 0 [{"specversion":"1.0","id":"workflow/1618584a/2","source":"workflow/1618584a","type":"state-recorded","time":"2026-12-25T13:11:09.564620Z","data":{"records":{}}}]
refab.events.step-recorded.workflow.- 3 3 0 [{"specversion":"1.0","id":"workflow/1618584a/3","source":"workflow/1618584a","type":"step-recorded","time":"2026-12-25T13:11:09.564620Z","data":{"settings":"a0c82a286819","inputs":[{"id":"workflow/1618584a/3.restored","type":"restored","data":{}}],"outputs":null,"at":"2026-12-25T13:11:09.564620Z","raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(4,1798204273.71279,'{}',CAST('refab.events.step-recorded.workflow.- 4 4 0 [{"specversion":"1.0","id":"workflow/1618584a/4","source":"workflow/1618584a","type":"step-recorded","time":"2026-12-25T13:11:13.712790Z","data":{"settings":"a0c82a286819","inputs":[{"id":"workflow/1618584a/4.0","type":"add-nodes","data":{"draft":"steward/8992b25cd6755b03281d484f88d7d78e","part":"000000.0000","links":[{"name":"first","parents":[],"kind":"job","work":"{\"job\":{\"spec\":{\"command\":[\"/bin/sh\",\"-c\",\"echo one\"],\"folder\":\"/\"},\"export\":\"none\"}}","within":null,"category":null,"priority":0,"final":false,"done":false},{"name":"second","parents":["first"],"kind":"job","work":"{\"job\":{\"spec\":{\"command\":[\"/bin/sh\",\"-c\",\"exit 1\"],\"folder\":\"/\"},\"export\":\"none\"}}","within":null,"category":null,"priority":0,"final":false,"done":false},{"name":"third","parents":["second"],"kind":"job","work":"{\"job\":{\"spec\":{\"command\":[\"/bin/sh\",\"-c\",\"true\"],\"folder\":\"/\"},\"export\":\"none\"}}","within":null,"category":null,"priority":0,"final":false,"done":false}]}}],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(7,1798204273.754796,'{}',CAST('refab.events.workflow-started.workflow.- 5 5 0 [{"specversion":"1.0","id":"workflow/1618584a/5","source":"workflow/1618584a","type":"workflow-started","time":"2026-12-25T13:11:13.754796Z","cause":"workflow/1618584a/5.0","data":{"workflow":"6","name":"chain","owner":"steward","nodes":3,"rescue":false}}]
refab.events.node-job-requested.workflow.- 6 6 0 [{"specversion":"1.0","id":"workflow/1618584a/6","source":"workflow/1618584a","type":"node-job-requested","time":"2026-12-25T13:11:13.754796Z","cause":"workflow/1618584a/5.0","data":{"workflow":"6","ticket":"0:1","epoch":0,"spec":{"cpus":1,"memory_bytes":134217728,"gpus":0,"gpu_model":null,"functions":{},"device_type":null,"image":null,"local":false,"require":[],"prefer":[],"tolerate":[],"attach":{},"spread":false,"gang":null,"on_memory_overuse":"warn","on_cpu_overuse":"warn","cpu_burst":10.0,"stdin":null,"stdout":null,"stderr":null,"append":false,"retry_output":"append","delete_logs_on_success":false,"sandbox":false,"disk_bytes":null,"inputs":[],"send_program":null,"stored_inputs":null,"outputs":[],"new_files":"none","deliver":true,"checkpoint_files":[],"checkpoint_signal":null,"checkpoint_exit_code":null,"credentials":{},"conda":null,"container":null,"command":["/bin/sh","-c","echo one"],"folder":"/","name":"first","array":null,"time_limit":null,"estimate":null,"retries":0,"priority":0,"rerun":true,"hold":false,"terminal":null,"after":[],"variables":{"REFAB_WORKFLOW_ID":"6","REFAB_WORKFLOW_NODE":"first","REFAB_WORKFLOW_STATUS":"0","REFAB_FAILED_NODES":"0","REFAB_RETRY":"0"},"templated":false},"environment":null,"owner":"steward","unix_user":"nobody","namespace":"default","id":null}}]
refab.events.step-recorded.workflow.- 7 7 0 [{"specversion":"1.0","id":"workflow/1618584a/7","source":"workflow/1618584a","type":"step-recorded","time":"2026-12-25T13:11:13.754796Z","data":{"settings":"a0c82a286819","inputs":[{"id":"workflow/1618584a/5.0","type":"start-workflow","data":{"id":"6","draft":"steward/8992b25cd6755b03281d484f88d7d78e","nodes":3,"name":"chain","owner":"steward","unix_user":"nobody","namespace":"default","environment":"9689588afd7211ca843e1673a828374ea3b2188320039affb12012d5fb7c330a","rules":{"max_jobs":null,"submit_delay":0.0,"categories":{},"groups":{}},"source":null,"hold":false}}],"outputs":["workflow/1618584a/5","workflow/1618584a/6"],"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(8,1798204273.863545,'{"scheduler/47093081": 87}',CAST('refab.events.step-recorded.workflow.- 8 8 0 [{"specversion":"1.0","id":"workflow/1618584a/8","source":"workflow/1618584a","type":"step-recorded","time":"2026-12-25T13:11:13.863545Z","data":{"settings":"a0c82a286819","inputs":["scheduler/47093081/87"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(10,1798204273.920412,'{"scheduler/47093081": 94}',CAST('refab.events.node-job-requested.workflow.- 9 9 0 [{"specversion":"1.0","id":"workflow/1618584a/9","source":"workflow/1618584a","type":"node-job-requested","time":"2026-12-25T13:11:13.920412Z","cause":"scheduler/47093081/94","data":{"workflow":"6","ticket":"1:1","epoch":0,"spec":{"cpus":1,"memory_bytes":134217728,"gpus":0,"gpu_model":null,"functions":{},"device_type":null,"image":null,"local":false,"require":[],"prefer":[],"tolerate":[],"attach":{},"spread":false,"gang":null,"on_memory_overuse":"warn","on_cpu_overuse":"warn","cpu_burst":10.0,"stdin":null,"stdout":null,"stderr":null,"append":false,"retry_output":"append","delete_logs_on_success":false,"sandbox":false,"disk_bytes":null,"inputs":[],"send_program":null,"stored_inputs":null,"outputs":[],"new_files":"none","deliver":true,"checkpoint_files":[],"checkpoint_signal":null,"checkpoint_exit_code":null,"credentials":{},"conda":null,"container":null,"command":["/bin/sh","-c","exit 1"],"folder":"/","name":"second","array":null,"time_limit":null,"estimate":null,"retries":0,"priority":0,"rerun":true,"hold":false,"terminal":null,"after":[],"variables":{"REFAB_WORKFLOW_ID":"6","REFAB_WORKFLOW_NODE":"second","REFAB_WORKFLOW_STATUS":"0","REFAB_FAILED_NODES":"0","REFAB_RETRY":"0"},"templated":false},"environment":null,"owner":"steward","unix_user":"nobody","namespace":"default","id":null}}]
refab.events.step-recorded.workflow.- 10 10 0 [{"specversion":"1.0","id":"workflow/1618584a/10","source":"workflow/1618584a","type":"step-recorded","time":"2026-12-25T13:11:13.920412Z","data":{"settings":"a0c82a286819","inputs":["scheduler/47093081/94"],"outputs":["workflow/1618584a/9","workflow/1618584a/9"],"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(11,1798204273.944629,'{"scheduler/47093081": 99}',CAST('refab.events.step-recorded.workflow.- 11 11 0 [{"specversion":"1.0","id":"workflow/1618584a/11","source":"workflow/1618584a","type":"step-recorded","time":"2026-12-25T13:11:13.944629Z","data":{"settings":"a0c82a286819","inputs":["scheduler/47093081/99"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(14,1798204273.984687,'{"scheduler/47093081": 102}',CAST('refab.events.workflow-node-finished.workflow.- 12 12 0 [{"specversion":"1.0","id":"workflow/1618584a/12","source":"workflow/1618584a","type":"workflow-node-finished","time":"2026-12-25T13:11:13.984687Z","cause":"scheduler/47093081/102","data":{"workflow":"6","node":"second","state":"failed","reason":{"code":"exit-code","message":"job 8: exited with 1 on n1"}}}]
refab.events.workflow-finished.workflow.- 13 13 0 [{"specversion":"1.0","id":"workflow/1618584a/13","source":"workflow/1618584a","type":"workflow-finished","time":"2026-12-25T13:11:13.984687Z","cause":"scheduler/47093081/102","data":{"workflow":"6","state":"failed"}}]
refab.events.step-recorded.workflow.- 14 14 0 [{"specversion":"1.0","id":"workflow/1618584a/14","source":"workflow/1618584a","type":"step-recorded","time":"2026-12-25T13:11:13.984687Z","data":{"settings":"a0c82a286819","inputs":["scheduler/47093081/102"],"outputs":["workflow/1618584a/12","workflow/1618584a/13"],"at":null,"raised":null}}]' AS BLOB));
CREATE TABLE ended_workflows (
	id INTEGER NOT NULL, 
	ended_at DOUBLE NOT NULL, 
	summary TEXT NOT NULL, 
	records TEXT NOT NULL, 
	PRIMARY KEY (id)
);
CREATE INDEX ix_ended_workflows_ended_at ON ended_workflows (ended_at);
