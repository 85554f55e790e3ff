AWSTemplateFormatVersion: "2010-09-09"
Description: Vendimia on AWS Batch. A bucket, Spot GPU machines that scale to zero, a queue and a job definition.

Parameters:
  Image:
    Type: String
    Description: The address of the image built from infra/Dockerfile, in a repository that ECS can pull from.
  Vpc:
    Type: AWS::EC2::VPC::Id
  Subnets:
    Type: List<AWS::EC2::Subnet::Id>
    Description: Subnets that can reach S3, ECR, ECS and CloudWatch Logs.
  MaxVcpus:
    Type: Number
    Default: 32
    MinValue: 4
    Description: Each job takes 4.
  InstanceTypes:
    Type: CommaDelimitedList
    Default: g4dn.xlarge,g4dn.2xlarge
    Description: Add g5.xlarge and g5.2xlarge where the region has them. Batch refuses a type that the region lacks.

Resources:
  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      VersioningConfiguration: {Status: Enabled}
      BucketEncryption:
        ServerSideEncryptionConfiguration:
          - ServerSideEncryptionByDefault: {SSEAlgorithm: AES256}
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      LifecycleConfiguration:
        Rules:
          - Id: staging
            Status: Enabled
            Prefix: staging/
            ExpirationInDays: 30
            NoncurrentVersionExpiration: {NoncurrentDays: 1}
          # The bucket keeps deleted files as old versions, so `dvc gc --cloud` alone would free nothing.
          - Id: collected-by-dvc
            Status: Enabled
            Prefix: dvc/
            NoncurrentVersionExpiration: {NoncurrentDays: 30}
          - Id: unfinished-uploads
            Status: Enabled
            AbortIncompleteMultipartUpload: {DaysAfterInitiation: 3}

  BucketPolicy:
    Type: AWS::S3::BucketPolicy
    Properties:
      Bucket: !Ref Bucket
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: OnlyOverTls
            Effect: Deny
            Principal: "*"
            Action: s3:*
            Resource: [!GetAtt Bucket.Arn, !Sub "${Bucket.Arn}/*"]
            Condition: {Bool: {aws:SecureTransport: "false"}}

  Logs:
    Type: AWS::Logs::LogGroup
    Properties:
      RetentionInDays: 30

  SecurityGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: The training machines accept nothing, and call only HTTPS.
      VpcId: !Ref Vpc
      SecurityGroupEgress:
        - {IpProtocol: tcp, FromPort: 443, ToPort: 443, CidrIp: 0.0.0.0/0}

  InstanceRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}
      ManagedPolicyArns:
        - !Sub arn:${AWS::Partition}:iam::aws:policy/service-role/AmazonEC2ContainerServiceforEC2Role

  InstanceProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles: [!Ref InstanceRole]

  # A job reads its inputs and writes under its own prefix. It cannot touch the pictures or the DVC remote.
  JobRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: ecs-tasks.amazonaws.com}
            Action: sts:AssumeRole
            Condition: {StringEquals: {aws:SourceAccount: !Ref AWS::AccountId}}
      Policies:
        - PolicyName: staging
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: s3:GetObject, Resource: !Sub "${Bucket.Arn}/staging/*"}
              - Effect: Allow
                Action: [s3:PutObject, s3:AbortMultipartUpload]
                Resource: !Sub ${Bucket.Arn}/staging/jobs/*
              # Without it, S3 answers 403 in place of 404 for a checkpoint that does not exist yet.
              - {Effect: Allow, Action: s3:ListBucket, Resource: !GetAtt Bucket.Arn}

  LaunchTemplate:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateData:
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          # The default 30 GiB would hardly hold the image.
          - DeviceName: /dev/xvda
            Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true}

  Machines:
    Type: AWS::Batch::ComputeEnvironment
    Properties:
      Type: MANAGED
      State: ENABLED
      ComputeResources:
        Type: SPOT
        AllocationStrategy: SPOT_PRICE_CAPACITY_OPTIMIZED
        MinvCpus: 0
        MaxvCpus: !Ref MaxVcpus
        InstanceTypes: !Ref InstanceTypes
        Ec2Configuration:
          - ImageType: ECS_AL2023_NVIDIA
        InstanceRole: !GetAtt InstanceProfile.Arn
        LaunchTemplate:
          LaunchTemplateId: !Ref LaunchTemplate
          Version: !GetAtt LaunchTemplate.LatestVersionNumber
        SecurityGroupIds: [!Ref SecurityGroup]
        Subnets: !Ref Subnets

  Queue:
    Type: AWS::Batch::JobQueue
    Properties:
      Priority: 1
      State: ENABLED
      ComputeEnvironmentOrder:
        - {Order: 1, ComputeEnvironment: !Ref Machines}

  JobDefinition:
    Type: AWS::Batch::JobDefinition
    Properties:
      # Users and the policy go by this name. The resource's Ref is one revision, which an update deregisters.
      JobDefinitionName: !Ref AWS::StackName
      Type: container
      RetryStrategy: {Attempts: 1}  # the flow sets its own for each job
      Timeout: {AttemptDurationSeconds: 43200}
      ContainerProperties:
        Image: !Ref Image
        JobRoleArn: !GetAtt JobRole.Arn
        ResourceRequirements:
          - {Type: VCPU, Value: "4"}
          - {Type: MEMORY, Value: "14000"}
          - {Type: GPU, Value: "1"}
        # Docker's 64 MB are too little for the data loader's workers.
        LinuxParameters: {SharedMemorySize: 4096}
        Environment:
          - {Name: AWS_DEFAULT_REGION, Value: !Ref AWS::Region}
        LogConfiguration:
          LogDriver: awslogs
          Options: {awslogs-group: !Ref Logs}

  # Attach this to whoever runs `vendimia run`.
  FlowPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: s3:ListBucket, Resource: !GetAtt Bucket.Arn}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:AbortMultipartUpload]
            Resource: !Sub ${Bucket.Arn}/*
          # For `sort --move` and `dvc gc --cloud` too. It cannot delete the old versions that this leaves.
          - {Effect: Allow, Action: s3:DeleteObject, Resource: !Sub "${Bucket.Arn}/*"}
          - Effect: Allow
            Action: batch:SubmitJob
            Resource:
              - !Ref Queue
              - !Sub arn:${AWS::Partition}:batch:${AWS::Region}:${AWS::AccountId}:job-definition/${AWS::StackName}
              - !Sub arn:${AWS::Partition}:batch:${AWS::Region}:${AWS::AccountId}:job-definition/${AWS::StackName}:*
              - !Sub arn:${AWS::Partition}:batch:${AWS::Region}:${AWS::AccountId}:job/*
          - Effect: Allow
            Action: batch:TerminateJob
            Resource: !Sub arn:${AWS::Partition}:batch:${AWS::Region}:${AWS::AccountId}:job/*
          # These three cannot be limited to a resource.
          - {Effect: Allow, Action: [batch:DescribeJobs, batch:DescribeJobQueues, batch:ListJobs], Resource: "*"}
          - {Effect: Allow, Action: logs:GetLogEvents, Resource: !GetAtt Logs.Arn}

Outputs:
  Queue:
    Description: compute.batch.queue
    Value: !Ref Queue
  JobDefinition:
    Description: compute.batch.job_definition
    Value: !Ref AWS::StackName
  Staging:
    Description: compute.batch.staging
    Value: !Sub s3://${Bucket}/staging
  DvcRemote:
    Value: !Sub s3://${Bucket}/dvc
  FlowPolicy:
    Value: !Ref FlowPolicy
